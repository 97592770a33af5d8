-- A product gets its barcode, and a delivery is booked for a day that the calendar lacks.
UPDATE "Stock"."Products" SET "Barcode" = '7031234567890' WHERE "ProductID" = 1;
INSERT INTO "Stock"."Movements" VALUES (4, 1, '2025-01-02 08:00:00', 20, 2.20);
