-- The source database of docs/tutorial.md. The server needs wal_level=logical.
\set ON_ERROR_STOP on
BEGIN;

CREATE TABLE customer (id int PRIMARY KEY, name text NOT NULL, password_hash text NOT NULL);
CREATE TABLE orders (
    id int PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customer,
    status text NOT NULL DEFAULT 'new',
    total numeric(10, 2) NOT NULL
);

INSERT INTO customer VALUES (1, 'Corner Cafe', '$2b$12$made.up.hash.one'), (2, 'Harbour Hotel', '$2b$12$made.up.hash.two');
INSERT INTO orders VALUES (101, 1, 'paid', 24.50), (102, 2, 'shipped', 310.00);

-- Every update then carries its whole row. Otherwise a large value that did not change can be lost.
ALTER TABLE customer REPLICA IDENTITY FULL;
ALTER TABLE orders REPLICA IDENTITY FULL;

-- A row inserted here has the connector take a new snapshot.
CREATE TABLE debezium_signal (id varchar(42) PRIMARY KEY, type varchar(32) NOT NULL, data varchar(2048));

-- The connector's login, and the tables whose changes PostgreSQL sends it. On a real server, add a password.
CREATE ROLE debezium LOGIN REPLICATION;
GRANT SELECT ON customer, orders, debezium_signal TO debezium;
CREATE PUBLICATION shop FOR TABLE customer, orders, debezium_signal;

COMMIT;
