BEGIN TRANSACTION;
CREATE TABLE campaign (
    id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT NOT NULL, host TEXT, started REAL, updated REAL,
    elapsed REAL DEFAULT 0, finished INTEGER DEFAULT 0
);
INSERT INTO "campaign" VALUES(1,'{"targets": ["k"], "cases": 120, "seed": 1, "jobs": 2}','host',1.79822010133639121056e+09,1.79822010292040038105e+09,1.35778144699906988535e+00,0);
CREATE TABLE target (campaign INTEGER, key TEXT, record TEXT NOT NULL, PRIMARY KEY (campaign, key));
INSERT INTO "target" VALUES(1,'["kernel", "softmax", ""]','{"name": "kernel", "op": "softmax", "against": "", "skipped": "", "doing": "fuzzing", "ran_on": "cpu", "version": "numpy 2.4.6", "cases": 21, "failing": 0, "vacuous": 0, "rejected": 0, "avoided": 0, "too_slow": 0, "closest": 0.06516301924545567, "seconds": 3.0608628089994454, "last_news": 21, "declined": {}, "findings": [], "now_passing": {}, "coverage": {"reached": 87, "cells": 211, "bits": "30120208a0a0100900412020ba723a22cb24a3fedcef1eb7fbff", "of": "65aa12a7e74f", "gaps": 81, "never_reached": ["cols=1", "values=falling", "values=huge", "values=wild", "dtype=float16 rows=1"]}, "drawn": 90, "owed": [[11, 60], [70, 90]]}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('campaign',1);
COMMIT;
PRAGMA user_version = 1;
