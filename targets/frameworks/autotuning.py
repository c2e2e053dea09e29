"""Makes Triton's autotuners run a chosen configuration, since any of them may win on some device and shape.

Reproducers contain this file, so it imports nothing of tilefuzz's.
"""

import traceback
from collections.abc import Callable
from typing import Any

# For each autotuned kernel that was launched: its name, the configuration, and how many it has.
LAUNCHED: dict[tuple[str, str, int], None] = {}
compiles_every_config = False  # under --compile-for
# An autotuner passes over a configuration that raises one of these.
_REFUSALS = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


def with_chosen_config(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that also takes "triton.config", the number of the configuration to run.

    It counts those that pruning leaves, and goes round again past the last. In each round, the kernels of a call
    that launches several are paired in another way.
    """

    def call(**arguments: Any) -> Any:
        from triton.runtime.autotuner import Autotuner

        number, tune, positions = arguments.pop("triton.config", 0), Autotuner.run, dict[int, int]()

        def run(tuner: Any, *given: Any, **named: Any) -> Any:
            if len(every := tuner.configs) < 2:
                return tune(tuner, *given, **named)
            tuner.nargs = dict(zip(tuner.arg_names, given, strict=False))
            configs = list(tuner.prune_configs(named))
            if compiles_every_config:
                _compile_each(tune, tuner, configs, given, named)
            first = (number + number // len(configs) * positions.setdefault(id(tuner), len(positions))) % len(configs)
            for left, config in zip(reversed(range(len(configs))), configs[first:] + configs[:first], strict=True):
                launch = tuner.base_fn.__name__, _text(config), len(every)
                tuner.configs, LAUNCHED[launch] = [config], None
                try:
                    return tune(tuner, *given, **named)
                except Exception as error:
                    if not (left and _is_refusal(error)):
                        raise
                    del LAUNCHED[launch]
                finally:
                    tuner.configs = every
            raise AssertionError

        Autotuner.run = run  # type: ignore[method-assign,assignment,unused-ignore]
        try:
            return function(**arguments)
        finally:
            Autotuner.run = tune  # type: ignore[method-assign,unused-ignore]

    return call


def _compile_each(tune: Callable[..., Any], tuner: Any, configs: list[Any], given: Any, named: Any) -> None:
    """Compiles every configuration, as an autotuner does before it picks one. Raises what it would not pass over."""
    every = tuner.configs
    for config in configs:
        tuner.configs = [config]
        try:
            tune(tuner, *given, **named | {"warmup": True})
        except Exception as error:
            if not _is_refusal(error):
                LAUNCHED[tuner.base_fn.__name__, _text(config), len(every)] = None
                raise
        finally:
            tuner.configs = every


def _text(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _is_refusal(error: BaseException | None) -> bool:
    while error:
        raised_in = [frame.name for frame in traceback.extract_tb(error.__traceback__)][-1:]
        if type(error).__name__ in _REFUSALS or raised_in == ["_new_static_assert"]:  # the interpreter's
            return True
        error = error.__cause__
    return False
