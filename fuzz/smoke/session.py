"""What the smoke tests in one pytest process share, with each other and with the other xdist workers."""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from tilefuzz.corpus.files import Lock
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.execute.hosts import Hosts, Selected, Setup
from tilefuzz.fuzz.pytest_plugin import CONFIGS
from tilefuzz.fuzz.settings import DEFAULT_CORPUS, Settings, read_settings, settings_from
from tilefuzz.targets.devices import Pin, accelerators, wanted_kinds

_OPTIONS = ("cases", "time", "seed", "device", "timeout", "corpus", "require_device", "strict")


class Session(contextlib.ExitStack):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self.root = config.rootpath
        given = {name: config.getoption(f"tilefuzz_{name}") for name in _OPTIONS}
        start = config.invocation_params.dir
        # Tests change the working directory, so every path is made absolute now.
        self.options = settings_from(given, "--tilefuzz-").with_paths(lambda path: str(start / path))
        self.project = read_settings(self.root).with_paths(os.path.abspath)
        settings = self.options.over(self.project)
        self.corpus = Corpus(Path(settings.corpus or self.root / DEFAULT_CORPUS))
        is_default = self.corpus.root == Path(self.project.corpus or start / DEFAULT_CORPUS)
        self.corpus_option = None if is_default else Path(os.path.relpath(self.corpus.root, start))
        self.start = start
        self.hosts = self.enter_context(Hosts(Setup.of(settings).device))
        # pytest-xdist gives each worker a folder inside one that it clears for each run.
        own = config.getoption("basetemp", None) if hasattr(config, "workerinput") else None
        self._shared = Path(own).parent if own else Path(self.enter_context(tempfile.TemporaryDirectory()))

    def settings(self, arguments: Settings) -> Settings:
        """Returns the settings for one test. The project's `time` is for campaigns, so here it is only a limit."""
        usual = replace(self.project, cases=self.project.cases or 200)
        return self.options.over(arguments.over(usual))

    def agree_on(self, topic: str, text: str) -> str:
        """Offers a text on a topic, and returns the text of the first xdist worker that did."""
        path = self._shared / f"tilefuzz-{hashlib.sha256(topic.encode(errors='replace')).hexdigest()[:24]}"
        with tempfile.NamedTemporaryFile(dir=self._shared) as draft, contextlib.suppress(FileExistsError):
            Path(draft.name).write_bytes(os.fsencode(text))
            os.link(draft.name, path)
        return os.fsdecode(path.read_bytes())

    def hosts_with_search_path(self) -> Hosts:
        """Returns hosts that find the modules that this process would, in the folders that pytest has added too."""
        self.hosts.environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        return self.hosts

    @contextlib.contextmanager
    def device_for(self, selected: Selected) -> Iterator[None]:
        """Waits until a device is free, and has it alone. The CPU is shared."""
        device, hosts = selected.device, self.hosts_with_search_path()
        kinds = wanted_kinds(device, [selected.spec.devices])
        pins = accelerators(kinds)
        if not pins and kinds and (device.kind or "cpu" not in (selected.spec.devices or ["cpu"])):
            pins = [Pin(kinds[0], str(index)) for index in range(device.index + 1)]  # a driver may show no node
        pins = pins[device.index :][:1] if device.index else pins
        if not pins:
            yield
            return
        with _one_of(pins) as pin, hosts:  # leaving it ends the worker, which frees the device
            hosts.close()
            hosts.environment |= pin.environment() if len(pins) > 1 else {}
            yield


@contextlib.contextmanager
def _one_of(pins: list[Pin]) -> Iterator[Pin]:
    """Waits for a free device, and locks it. Two CI jobs of one user on one host share these locks."""
    folder = Path(tempfile.gettempdir(), f"tilefuzz-devices-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    locks = {pin: Lock(folder / str(pin).replace("/", "-")) for pin in pins}
    while not (pin := next((pin for pin, lock in locks.items() if lock.take()), None)):
        time.sleep(0.05)
    try:
        yield pin
    finally:
        locks[pin].release()


_KEY = pytest.StashKey[Session]()


def current_session() -> Session | None:
    """Returns None if the plugin is not loaded."""
    if not CONFIGS:
        return None
    config = CONFIGS[-1]
    if _KEY not in config.stash:
        config.stash[_KEY] = Session(config)
        config.add_cleanup(config.stash[_KEY].close)
    return config.stash[_KEY]
