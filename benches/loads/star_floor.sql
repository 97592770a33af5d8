-- The star's tables for a first load by hand, with the columns of star.toml and of its joined inputs.
CREATE TABLE history (
    is_deleted boolean NOT NULL DEFAULT false, deleted_at timestamptz, is_inferred boolean NOT NULL DEFAULT false,
    valid_from timestamptz NOT NULL DEFAULT '1900-01-01', valid_to timestamptz, is_current boolean NOT NULL DEFAULT true
);
ALTER TABLE order_lines DROP discount;
ALTER TABLE orders DROP reference, DROP total, DROP shipped_on, DROP note;
CREATE TABLE dim_customer (customer_sk bigint GENERATED ALWAYS AS IDENTITY, LIKE customers, LIKE history INCLUDING DEFAULTS);
CREATE TABLE dim_product (product_sk bigint GENERATED ALWAYS AS IDENTITY, LIKE products, LIKE history INCLUDING DEFAULTS);
