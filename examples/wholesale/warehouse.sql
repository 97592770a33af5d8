-- The warehouse as an older loader left it. It has not seen the last invoice yet.
CREATE SCHEMA "Dimension"
GO
CREATE SCHEMA "Fact"
GO
CREATE TABLE "Dimension"."City" (
    "City Key" int PRIMARY KEY, "Source City ID" int NOT NULL, "City" nvarchar(50) NOT NULL,
    "State Province" nvarchar(50) NOT NULL, "Country" nvarchar(60) NOT NULL, "Latest Population" int NOT NULL,
    "Valid From" datetime2(7) NOT NULL, "Valid To" datetime2(7) NOT NULL, "Lineage Key" int NOT NULL
);
CREATE TABLE "Dimension"."Customer" (
    "Customer Key" int PRIMARY KEY, "Source Customer ID" int NOT NULL, "Customer" nvarchar(100) NOT NULL,
    "Bill To Customer" nvarchar(100) NOT NULL, "Category" nvarchar(50) NOT NULL, "Primary Contact" nvarchar(50) NOT NULL,
    "Valid From" datetime2(7) NOT NULL, "Valid To" datetime2(7) NOT NULL, "Lineage Key" int NOT NULL
);
CREATE TABLE "Dimension"."Employee" (
    "Employee Key" int PRIMARY KEY, "Source Employee ID" int NOT NULL, "Employee" nvarchar(50) NOT NULL,
    "Valid From" datetime2(7) NOT NULL, "Valid To" datetime2(7) NOT NULL, "Lineage Key" int NOT NULL
);
CREATE TABLE "Fact"."Sale" (
    "Sale Key" bigint IDENTITY PRIMARY KEY,
    "City Key" int NOT NULL REFERENCES "Dimension"."City" ("City Key"),
    "Customer Key" int NOT NULL REFERENCES "Dimension"."Customer" ("Customer Key"),
    "Bill To Customer Key" int NOT NULL REFERENCES "Dimension"."Customer" ("Customer Key"),
    "Salesperson Key" int NOT NULL REFERENCES "Dimension"."Employee" ("Employee Key"),
    "Invoice Date Key" date NOT NULL, "Source Line ID" int NOT NULL, "Description" nvarchar(100) NOT NULL,
    "Quantity" int NOT NULL, "Total" decimal(18, 2) NOT NULL, "Lineage Key" int NOT NULL
);
-- It has no column for the source's key.
CREATE TABLE "Fact"."Movement" (
    "Movement Key" bigint IDENTITY PRIMARY KEY, "Date Key" int NOT NULL, "Quantity" int NOT NULL, "Cost" decimal(18, 2) NOT NULL
);

INSERT INTO "Dimension"."City" VALUES
    (0, 0, 'Unknown', 'N/A', 'N/A', 0, '2020-01-01', '9999-12-31 23:59:59.999999', 0),
    (1, 1, 'Bergen', 'Vestland', 'Norway', 290000, '2020-01-01', '9999-12-31 23:59:59.999999', 0),
    (2, 2, 'Narvik', 'Nordland', 'Norway', 21000, '2020-01-01', '9999-12-31 23:59:59.999999', 0);
INSERT INTO "Dimension"."Customer" VALUES
    (0, 0, 'Unknown', 'N/A', 'N/A', 'N/A', '2020-01-01', '9999-12-31 23:59:59.999999', 0),
    (1, 1, 'Harbour Ropes', 'Harbour Ropes', 'Chandler', 'Buyer Three', '2020-01-01', '2023-01-01', 0),
    (2, 1, 'Harbour Supply', 'Harbour Supply', 'Chandler', 'Buyer Three', '2023-01-01', '9999-12-31 23:59:59.999999', 0),
    (3, 2, 'Harbour Kiosk', 'Harbour Supply', 'Kiosk', 'N/A', '2023-01-01', '9999-12-31 23:59:59.999999', 0);
INSERT INTO "Dimension"."Employee" VALUES
    (0, 0, 'Unknown', '2020-01-01', '9999-12-31 23:59:59.999999', 0),
    (1, 1, 'Seller One', '2020-01-01', '9999-12-31 23:59:59.999999', 0),
    (2, 2, 'Seller Two', '2020-01-01', '9999-12-31 23:59:59.999999', 0);
INSERT INTO "Fact"."Sale" (
    "City Key", "Customer Key", "Bill To Customer Key", "Salesperson Key", "Invoice Date Key", "Source Line ID",
    "Description", "Quantity", "Total", "Lineage Key"
) VALUES (1, 1, 1, 1, '2021-03-01', 1, 'Rope', 10, 45.00, 0);
INSERT INTO "Fact"."Movement" ("Date Key", "Quantity", "Cost") VALUES (20231120, 50, 100.00), (20240304, 40, 84.00);
