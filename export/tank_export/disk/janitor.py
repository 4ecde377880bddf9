"""A program that removes a scratch folder once its input closes: `python janitor.py FOLDER PRECIOUS`.

That happens when the process that started it ends, even by `kill -9` or for lack of memory.
"""

import os
import shutil
import sys
import time

if __name__ == "__main__":
    folder, precious = sys.argv[1:]
    sys.stdin.buffer.read()
    for _ in range(50):  # A compiler that outlived its parent may still be writing there.
        if not os.path.exists(os.path.join(folder, precious)):
            shutil.rmtree(folder, ignore_errors=True)
        if os.path.exists(folder):
            time.sleep(0.1)
