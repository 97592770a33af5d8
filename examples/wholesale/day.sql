-- A day of business. The kiosk moves, its category is renamed, and a seller leaves.
UPDATE "Sales"."Customers" SET "DeliveryCityID" = 2 WHERE "CustomerID" = 2;
UPDATE "Sales"."Categories" SET "CategoryName" = 'Corner shop' WHERE "CategoryID" = 2;
UPDATE "Application"."People" SET "IsEmployee" = '0' WHERE "PersonID" = 1;
UPDATE "Application"."Cities" SET "Population" = 21500 WHERE "CityID" = 2;
GO
-- An invoice is dated ahead, one old line is corrected and another is withdrawn.
INSERT INTO "Sales"."Invoices" VALUES (3, 2, 1, 2, '2099-01-01 10:00:00');
INSERT INTO "Sales"."InvoiceLines" VALUES (4, 3, 'Rope', 2, 4.75);
UPDATE "Sales"."InvoiceLines" SET "Quantity" = 4 WHERE "InvoiceLineID" = 2;
DELETE FROM "Sales"."InvoiceLines" WHERE "InvoiceLineID" = 3;
