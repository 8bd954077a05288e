"""How the operator copes with many resources at zero replicas. It fails if a limit is missed.

scripts/test-cluster.sh .venv/bin/python -m benchmarks.operator_scale
"""

import argparse
import json
import re
import sys
import time

from tests.cluster.driver import OPERATOR_NAMESPACE, inference_service, installation

MAX_SECONDS, MAX_MEGABYTES = 60, 200
FROM_ZERO = {"minReplicas": 0, "maxReplicas": 2}
# Without routers, since a node holds only 110 pods.
SPEC = {"model": "a/b", "prefill": FROM_ZERO, "decode": FROM_ZERO, "router": {"replicas": 0}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=200)
    parser.add_argument("--rest", type=float, default=30, help="seconds to watch it at rest")
    flags = parser.parse_args()
    resources = [inference_service(f"model-{index}", **SPEC) for index in range(flags.resources)]

    with installation() as cluster:
        began = time.monotonic()
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": resources})
        cluster.kubectl("create", "--filename=-", "--validate=false", stdin=document)
        while cluster.kubectl("get", "baton", "--no-headers").count(" Stopped ") < len(resources):
            if time.monotonic() - began > 10 * MAX_SECONDS:
                cluster.describe()
                return 1
            time.sleep(1)
        seconds = time.monotonic() - began
        children = len(cluster.kubectl("get", "deployments,services,pdb,netpol", "--output=name").split())

        before, cpu = cluster.operator_calls(), cluster.operator_metric("process_cpu_seconds_total")
        time.sleep(flags.rest)
        reads, writes = (now - then for now, then in zip(cluster.operator_calls(), before, strict=True))
        resting_cpu = cluster.operator_metric("process_cpu_seconds_total") - cpu
        pod = cluster.operator_pod()
        command = ["exec", pod["metadata"]["name"], "--", "cat", "/proc/1/status"]
        peak = re.search(r"VmHWM:\s*(\d+) kB", cluster.kubectl(*command, namespace=OPERATOR_NAMESPACE))
        megabytes = int(peak[1]) * 1024 / 1e6
        restarts = pod["status"]["containerStatuses"][0]["restartCount"]

    print(f"{len(resources)} resources and {children} children converged in {seconds:.1f} s")
    print(f"by then: {before[0]:.0f} reads, {before[1]:.0f} writes, {cpu:.1f} s of CPU with the start")
    print(f"in {flags.rest:g} s at rest: {reads:.0f} reads, {writes:.0f} writes, {resting_cpu:.1f} s of CPU")
    print(f"peak resident memory: {megabytes:.0f} MB; restarts: {restarts}")
    return int(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES or writes > 0 or restarts > 0)


if __name__ == "__main__":
    sys.exit(main())
