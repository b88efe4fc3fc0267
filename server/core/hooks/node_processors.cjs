// Node counts processors in /proc/stat and in its affinity mask, which are the host's. This is appended to
// the preload, and likewise keeps to old syntax.
{
  // biome-ignore lint/style/useNodejsImportProtocol: Node 12 lacks it
  const [fs, os] = [require("fs"), require("os")];
  const { availableParallelism, cpus } = os;

  const online = () => {
    try {
      return Number(fs.readFileSync("/sys/devices/system/cpu/online", "latin1").match(/(\d+)\s*$/)[1]) + 1;
    } catch (_error) {
      return Infinity;
    }
  };

  os.cpus = () => cpus().slice(0, online());
  if (availableParallelism) os.availableParallelism = () => Math.min(availableParallelism(), online());
}
