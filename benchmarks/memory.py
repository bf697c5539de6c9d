"""How far this process's memory rises during some work."""

import threading

import psutil


class MemoryRise:
    """Samples the resident size, because the kernel's own peak may date from before the work."""

    def __enter__(self):
        self._process, self._done = psutil.Process(), threading.Event()
        self._sizes = [self._process.memory_info().rss]
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self.megabytes = (max(*self._sizes, self._process.memory_info().rss) - self._sizes[0]) / 2**20

    def _sample(self):
        while not self._done.wait(0.05):
            self._sizes.append(self._process.memory_info().rss)
