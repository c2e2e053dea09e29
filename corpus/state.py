"""The state of a corpus's campaigns, in SQLite. docs/corpus.md has the format."""

import contextlib
import hashlib
import json
import socket
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilefuzz.corpus.files import (
    CannotRead,
    CannotWrite,
    Lock,
    Newer,
    Refused,
    parse_json,
    reading,
    refuse_links,
    writing,
)
from tilefuzz.corpus.store import WORKSPACE, Corpus

FORMAT = 1
STATE_FILE = "state.sqlite"
REMEDY = "Delete it: that loses the counts of past runs, but no finding"
_FINISHED_KEPT = 20
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_TOOBIG,
)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS campaign (
    id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT NOT NULL, host TEXT, started REAL, updated REAL,
    elapsed REAL DEFAULT 0, finished INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS target (campaign INTEGER, key TEXT, record TEXT NOT NULL, PRIMARY KEY (campaign, key));
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_ORIGIN_TABLE = "CREATE TABLE IF NOT EXISTS origin (campaign INTEGER PRIMARY KEY, digest TEXT NOT NULL)"
# Far more than any real file needs. Someone else's could hold a view that never ends, or a huge text.
_MOST_STEPS, _LONGEST_TEXT = 2_000_000, 2**24

Record = dict[str, Any]


@dataclass(frozen=True)
class Campaign:
    id: int
    request: Record
    host: str
    started: float
    updated: float
    elapsed: float
    finished: bool
    origin: str | None  # as `State.origin_of` gave it when the campaign was last saved. The first release wrote none


class State(contextlib.ExitStack):
    """The state file of a corpus. Each change is one transaction, so a killed run leaves the last whole one."""

    def __init__(self, corpus: Corpus) -> None:
        super().__init__()
        self._corpus, self.path = corpus, corpus.root / WORKSPACE / STATE_FILE
        self._inode: int | None = None  # of the file that is open
        self._steps = 0

    def _is_endless(self) -> bool:
        self._steps += _MOST_STEPS // 10
        return self._steps > _MOST_STEPS

    @property
    def has_gone(self) -> bool:
        """Whether the file has been deleted or replaced since it was opened."""
        try:
            return self._inode not in (None, self.path.stat().st_ino)
        except OSError:
            return self._inode is not None

    def reopen(self) -> None:
        """Makes the next use open the file again, or make a new one."""
        self._inode = None
        vars(self).pop("_db", None)

    def origin_of(self, request: Record) -> str:
        """Returns a digest of this very file and of a request. Copying the one, or editing the other, changes it."""
        identity = [str(self.path.resolve()), self.path.stat().st_ino, request]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        """The database. It is made on first use, so that a run which is refused leaves nothing behind."""
        self._corpus.workspace()
        refuse_links(self.path)
        if self.path.exists() and not self.path.is_file():
            raise Refused("is not a plain file. Remove it")
        try:
            db, version = self._connect("")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK):
                raise
            db, version = self._connect("?nolock=1")  # a file system without locks, which one run at a time can use
        if version > FORMAT:
            raise Newer(f"format {version}, and this tilefuzz reads up to {FORMAT}")
        if not version:
            db.executescript(_SCHEMA)
        return db

    def _connect(self, options: str) -> tuple[sqlite3.Connection, int]:
        """Opens the file with the options of an SQLite URI, and returns its format too."""
        # A coordinator may use it from a thread of its own, while the thread that opened it runs a job.
        uri = self.path.absolute().as_uri() + options
        db = sqlite3.connect(uri, timeout=60, isolation_level=None, check_same_thread=False, uri=True)
        self.callback(db.close)
        self._inode = self.path.stat().st_ino
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_TEXT)
        db.set_progress_handler(self._is_endless, _MOST_STEPS // 10)
        return db, db.execute("PRAGMA user_version").fetchone()[0]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self._steps = 0
        try:
            with reading(self.path, REMEDY):
                yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE:
                raise CannotRead(f"{self.path} is damaged: {error}. {REMEDY}.") from None
            raise CannotWrite(f"cannot write {self.path}: {error}. Make room, or check its permissions.") from None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _lock(self, campaign: int) -> Lock:
        return Lock(self.path.with_name(f".{campaign}.running"))

    def campaigns(self) -> list[Campaign]:
        """Returns every campaign, the latest first."""
        if not self.path.exists():
            return []
        with self._errors():
            rows = self._db.execute(
                "SELECT id, request, host, started, updated, elapsed, finished FROM campaign ORDER BY id DESC"
            ).fetchall()
            has_origins = self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'origin'").fetchone()
            origins = dict(self._db.execute("SELECT campaign, digest FROM origin").fetchall() if has_origins else [])
            return [
                Campaign(
                    int(id),
                    _record(request),
                    str(host),
                    float(started),
                    float(updated),
                    float(elapsed),
                    bool(finished),
                    origins.get(id),
                )
                for id, request, host, started, updated, elapsed, finished in rows
            ]

    def targets(self, campaign: int) -> dict[str, Record]:
        with self._errors():
            rows = self._db.execute("SELECT key, record FROM target WHERE campaign = ? ORDER BY rowid", [campaign])
            return {key: _record(record) for key, record in rows.fetchall()}

    def is_running(self, campaign: int) -> bool:
        lock = self._lock(campaign)
        try:
            return not lock.take()
        except OSError:
            return False
        finally:
            lock.release()

    def claim(self, campaign: int) -> bool:
        """Tries to make this process the one that runs a campaign. Returns False if another process runs it."""
        lock = self._lock(campaign)
        self.callback(lock.release)
        for _ in range(20):  # `status` holds it for a moment, and so do the jobs of a run that was just killed
            with writing(self.path.parent):
                if lock.take():
                    return True
            time.sleep(0.05)
        return False

    def begin(self, request: Record) -> int:
        """Adds a campaign, claims it, and returns its id. Deletes the oldest finished campaigns to make room."""
        with self._transaction():
            old_ids_query = "SELECT id FROM campaign WHERE finished ORDER BY id DESC LIMIT -1 OFFSET ?"
            for (campaign,) in self._db.execute(old_ids_query, [_FINISHED_KEPT - 1]).fetchall():
                self._db.execute("DELETE FROM target WHERE campaign = ?", [campaign])
                self._db.execute("DELETE FROM campaign WHERE id = ?", [campaign])
                self._lock(campaign).path.unlink(missing_ok=True)
            row = [json.dumps(request), socket.gethostname(), time.time(), time.time()]
            inserted = self._db.execute(
                "INSERT INTO campaign (request, host, started, updated) VALUES (?, ?, ?, ?)", row
            )
            assert inserted.lastrowid is not None
            self.claim(inserted.lastrowid)
        return inserted.lastrowid

    def save(
        self, campaign: int, request: Record, elapsed: float, finished: bool, targets: Mapping[str, Record]
    ) -> None:
        with self._transaction():
            self._db.execute(
                "UPDATE campaign SET request = ?, host = ?, updated = ?, elapsed = ?, finished = ? WHERE id = ?",
                [json.dumps(request), socket.gethostname(), time.time(), elapsed, finished, campaign],
            )
            self._db.execute(_ORIGIN_TABLE)
            self._db.execute("INSERT OR REPLACE INTO origin VALUES (?, ?)", [campaign, self.origin_of(request)])
            self._db.executemany(
                "INSERT INTO target VALUES (?, ?, ?) ON CONFLICT (campaign, key)"
                " DO UPDATE SET record = excluded.record",
                [(campaign, key, json.dumps(record)) for key, record in targets.items()],
            )


def _record(text: str) -> Record:
    record = parse_json(text.encode())
    if not isinstance(record, dict):
        raise TypeError("a request or a target's record is not a JSON object")
    return record
