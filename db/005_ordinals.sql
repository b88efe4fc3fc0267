-- How much of its agent's journal the server had taken when it wrote the row. The next server goes on from there.
ALTER TABLE chunk ADD COLUMN ordinal INTEGER NOT NULL DEFAULT 0;
ALTER TABLE event ADD COLUMN ordinal INTEGER NOT NULL DEFAULT 0;
