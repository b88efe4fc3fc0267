"""Starts a server once, so that the cache holds the root image, its disk and the guest's kernel."""

from harness import Server, scratch_folder

with scratch_folder() as folder:
    settings = {"COPPICE_ENGINE": "microvm", "COPPICE_ACCEL": "tcg", "COPPICE_MEMORY_MIB": "256"}
    with Server(folder / "data", env=settings, show_log=True):
        pass
