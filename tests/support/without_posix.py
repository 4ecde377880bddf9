"""Runs `tank` without what Windows lacks. Its workers run this file too, as their main module."""

import os
import select
import selectors
import signal
import socket
import sys

import psutil  # noqa: F401  (Its part for Linux needs what is removed below.)

sys.modules["resource"] = None
for module, names in {
    os: ["fork", "sched_getaffinity", "sched_yield", "preadv", "killpg"],
    select: ["poll", "epoll"],
    selectors: ["PollSelector", "EpollSelector"],
    signal: ["SIGPROF", "SIGCHLD", "SIGBUS", "SIGHUP", "setitimer"],
    socket: ["send_fds", "recv_fds"],
}.items():
    for name in names:
        delattr(module, name)
selectors.DefaultSelector = selectors.SelectSelector

if __name__ == "__main__":
    from tank_runtime.cli import main
    from tank_runtime.server.workers import pool, spawning

    pool.Starter = spawning.Spawner
    sys.exit(main())
