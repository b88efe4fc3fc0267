-- What a paused sandbox needs in order to be listed and resumed after a restart, as JSON. It holds no secret.
ALTER TABLE node ADD COLUMN resumption TEXT;
