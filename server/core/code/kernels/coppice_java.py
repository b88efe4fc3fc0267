"""Starts and interrupts the Java kernel, which is Kernel.java."""

from coppice_driver import Driver


class Kernel(Driver):
    language = "Java"
    command = (
        "java",
        # Fewer threads and no shared file for each child to restore.
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        *(f"-D{stream}.encoding=UTF-8" for stream in ("file", "stdout", "stderr")),
        # The environment and the global generators have no public setters.
        *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "util", "util.concurrent")),
        "--source",
        "17",
    )

    def interrupt_child(self) -> None:
        self.tell("interrupt")  # SIGINT would end the JVM.
