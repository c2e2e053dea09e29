"""Compiling for a TPU that is not there. Run by `make test-libtpu`, in a network namespace with no way out."""

import json
import socket
import subprocess
import sys

import pytest

from helpers import ENVIRONMENT

# Loaded into every process, to write down each attempt to reach an address or to look up a name.
_SPY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
static void note(const char *what) {
  FILE *log = fopen(getenv("SPY_LOG"), "a");
  fprintf(log, "%s\n", what);
  fclose(log);
}
int connect(int fd, const struct sockaddr *to, socklen_t size) {
  if (to->sa_family == AF_INET || to->sa_family == AF_INET6) note("connect");
  return ((int (*)(int, const struct sockaddr *, socklen_t))dlsym(RTLD_NEXT, "connect"))(fd, to, size);
}
int getaddrinfo(const char *name, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
  note("getaddrinfo");
  return EAI_FAIL;
}
"""


@pytest.fixture
def watched(tmp_path_factory):
    """An environment in which any use of the network fails the test."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "use `make test-libtpu`"
    folder = tmp_path_factory.mktemp("spy")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "spy.so"], input=_SPY.encode(), check=True)
    log = folder / "log"
    environment = ENVIRONMENT | {"LD_PRELOAD": str(folder / "spy.so"), "SPY_LOG": str(log)}
    subprocess.run(
        [sys.executable, "-c", "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"], env=environment
    )
    assert "connect" in log.read_text()
    log.unlink()
    yield environment
    assert not log.exists(), log.read_text()


def test_instruction_counts_on_v4(watched):
    script = """if True:
        import json, jax, jax.numpy as jnp
        from tilefuzz import pallas
        tile = jax.ShapeDtypeStruct((8, 128), jnp.float32)
        functions = [lambda x, y: jnp.exp(x), jnp.divide, lambda x, y: jax.nn.sigmoid(x)]
        listings = [pallas.compile_for("v4", pallas.elementwise(each), tile, tile) for each in functions]
        print(json.dumps([each.counts for each in listings]))
    """
    counts = json.loads(subprocess.run([sys.executable, "-c", script], env=watched, capture_output=True).stdout)
    assert [sum(each.values()) for each in counts] == [3, 16, 19] and "vpow2.f32" in counts[0]


def test_a_rejected_case_is_shrunk_and_replays_only_where_it_can_be_compiled(project, watched):
    project.write("""
        import jax.numpy as jnp
        kernel = tilefuzz.pallas.elementwise(jnp.add)
        where = {"dtype": ["float32", "float16"], "rows": range(1, 17), "cols": range(1, 257)}
        tilefuzz.target("add", name="add", framework="jax", where=where)(lambda x, y: kernel(x, y))
    """)
    result = project.cli("run", "k.py", "--compile-for", "v5e", "--cases", 20, "--seed", 1, env=watched)
    case = result.finding["case"]
    assert (result.finding["kind"], case["dtype"], case["rows"], case["cols"]) == ("compile-error", "float16", 1, 1)
    assert "compiled for TPU v5e, not run on one" in result.target["ran_on"]
    assert project.cli("replay", "--target", "k.py", env=watched).json["cases"][0]["status"] == "failing"
    without = project.cli("replay", "--target", "k.py", env=watched | {"PYTHONPATH": ""})
    assert without.status == 2 and "libtpu" in without.out


def test_a_finding_keeps_its_listing(project, watched):
    project.write("""
        import jax.numpy as jnp
        kernel = tilefuzz.pallas.elementwise(jnp.exp)
        where = {"dtype": "float32", "rows": 8, "cols": 128}
        tilefuzz.target("sigmoid", name="wrong", framework="jax", where=where)(lambda x: kernel(x))
    """)
    arguments = ("--compile-for", "v4", "--cases", 1, "--where", "values=normal")
    finding = project.cli("run", "k.py", *arguments, env=watched).finding
    assert sum(finding["instructions"].values()) == 3
    assert "vpow2" in (project.folder / finding["path"] / "listing.txt").read_text()


def test_the_shipped_kernels_compile(project, watched):
    arguments = ("--compile-for", "v5e", "--cases", 1, "--seed", 1, "--timeout", 120, "--where", "seq_len=128")
    no_known_fault = ("--where", "q_len=8,128", "--where", "window=None")
    result = project.cli("run", "pallas.tpu_*", *arguments, *no_known_fault, env=watched)
    assert result.status == 0, result.out
    assert all(run["cases"] and "compiled for TPU v5e" in run["ran_on"] for run in result.json["targets"])


def test_an_installed_libtpu_stays_quiet_in_an_ordinary_run(project, watched):
    assert project.cli("run", "pallas.tpu_add", "--cases", 1, env=watched).target["cases"] == 1
    assert "ok the TPU compiler" in project.cli("doctor", env=watched).out
