"""The file that takes what a host and its worker print. It holds only the output of the latest call."""

import os
import re

_TAIL = 4000
# A printed stack goes on to our own frames and a list of every extension module. A program's worker only waits.
_NOT_THE_KERNELS = re.compile(
    r'Current thread [^\n]*\n(  File [^\n]*\n)*?  File "[^"\n]*fuzz/user_ops/programs\.py".*'
    r'|  File "[^"\n]*targets/worker/unmapped\.py"[^\n]*\n'
    r'|  File "[^"\n]*targets/(worker/serve|frameworks/(base|torch|jax))\.py".*|\nExtension modules:.*',
    re.DOTALL,
)


class Log:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def truncate(self, size: int = 0) -> None:
        if self.size > size:
            os.ftruncate(self.fd, size)

    def read(self, start: int, most: int) -> str:
        return os.pread(self.fd, most, start).decode(errors="replace")

    def tail(self) -> str:
        """Returns the end of the log, without tilefuzz's own frames."""
        return _NOT_THE_KERNELS.sub("", self.read(max(0, self.size - _TAIL), _TAIL)).strip()
