-- A wholesaler's order-entry database, with made-up rows.
CREATE SCHEMA "Application"
GO
CREATE SCHEMA "Sales"
GO
CREATE SCHEMA "Stock"
GO
CREATE TABLE "Application"."Countries" ("CountryID" int PRIMARY KEY, "CountryName" nvarchar(60) NOT NULL);
CREATE TABLE "Application"."Provinces" ("ProvinceID" int PRIMARY KEY, "ProvinceName" nvarchar(50) NOT NULL, "CountryID" int NOT NULL);
CREATE TABLE "Application"."Cities" ("CityID" int PRIMARY KEY, "CityName" nvarchar(50) NOT NULL, "ProvinceID" int NOT NULL, "Population" int);
CREATE TABLE "Application"."People" (
    "PersonID" int PRIMARY KEY, "FullName" nvarchar(50) NOT NULL, "IsEmployee" bit NOT NULL, "PasswordHash" nvarchar(60)
);
CREATE TABLE "Sales"."Categories" ("CategoryID" int PRIMARY KEY, "CategoryName" nvarchar(50) NOT NULL);
CREATE TABLE "Sales"."Customers" (
    "CustomerID" int PRIMARY KEY, "CustomerName" nvarchar(100) NOT NULL, "BillToCustomerID" int NOT NULL,
    "CategoryID" int NOT NULL, "ContactPersonID" int, "DeliveryCityID" int NOT NULL
);
CREATE TABLE "Sales"."Invoices" (
    "InvoiceID" int PRIMARY KEY, "CustomerID" int NOT NULL, "BillToCustomerID" int NOT NULL, "SalespersonID" int,
    "InvoicedAt" datetime2(6) NOT NULL
);
CREATE TABLE "Sales"."InvoiceLines" (
    "InvoiceLineID" int PRIMARY KEY, "InvoiceID" int NOT NULL, "Description" nvarchar(100) NOT NULL,
    "Quantity" int NOT NULL, "UnitPrice" decimal(10, 2) NOT NULL
);
CREATE TABLE "Stock"."Products" (
    "ProductID" int PRIMARY KEY, "ProductName" nvarchar(50) NOT NULL, "Barcode" nvarchar(13), "ValidFrom" datetime2(6) NOT NULL
);
CREATE TABLE "Stock"."ProductsArchive" (
    "ProductID" int NOT NULL, "ProductName" nvarchar(50) NOT NULL, "Barcode" nvarchar(13), "ValidFrom" datetime2(6) NOT NULL,
    "ValidTo" datetime2(6) NOT NULL
);
CREATE TABLE "Stock"."Movements" (
    "MovementID" int PRIMARY KEY, "ProductID" int, "MovedAt" datetime2(6) NOT NULL, "Quantity" int NOT NULL,
    "UnitCost" decimal(10, 2) NOT NULL
);

INSERT INTO "Application"."Countries" VALUES (1, 'Norway');
INSERT INTO "Application"."Provinces" VALUES (1, 'Vestland', 1), (2, 'Nordland', 1);
INSERT INTO "Application"."Cities" VALUES (1, 'Bergen', 1, 290000), (2, 'Narvik', 2, 21000);
INSERT INTO "Application"."People" VALUES (1, 'Seller One', '1', 'x'), (2, 'Seller Two', '1', 'y'), (3, 'Buyer Three', '0', NULL);
INSERT INTO "Sales"."Categories" VALUES (1, 'Chandler'), (2, 'Kiosk');
INSERT INTO "Sales"."Customers" VALUES (1, 'Harbour Supply', 1, 1, 3, 1), (2, 'Harbour Kiosk', 1, 2, NULL, 1);
INSERT INTO "Sales"."Invoices" VALUES (1, 1, 1, 1, '2021-03-01 10:00:00'), (2, 2, 1, NULL, '2024-06-01 10:00:00');
INSERT INTO "Sales"."InvoiceLines" VALUES (1, 1, 'Rope', 10, 4.50), (2, 2, 'Twine', 3, 1.20), (3, 2, 'Tape', 1, 2.00);
INSERT INTO "Stock"."Products" VALUES (1, 'Hemp rope', NULL, '2024-04-01');
INSERT INTO "Stock"."ProductsArchive" VALUES (1, 'Rope', NULL, '2020-01-01', '2024-04-01');
INSERT INTO "Stock"."Movements" VALUES
    (1, 1, '2023-11-20 09:00:00', 50, 2.00), (2, 1, '2024-03-04 09:00:00', 40, 2.10), (3, 1, '2024-06-01 11:00:00', -3, 2.10);
