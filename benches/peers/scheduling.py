"""One timed run of jobs that do nothing, so that scheduling is all of their cost.

As a program, it is Spark's side. Usage: scheduling.py MASTER TASKS JOBS TEMP_DIR
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import cluster
import engines
import measure
from cluster import REPLICAS, START_SECONDS_MAX
from measure import BenchmarkError, Sample

# Each executor has a process of its own, two cores and 1,024 MiB.
SPARK_CLUSTER = f"local-cluster[{REPLICAS},2,1024]"
# Of each of a small job's two stages.
SMALL_JOB_TASKS = 2
RATE, LATENCY = "tasks per second", "a two-stage job's median, ms"
OVER_IDEAL = "over the ideal"


def ours(shardmill: Path, tasks: int, jobs: int, source: Path, scratch: Path) -> Sample:
    with cluster.start(shardmill, scratch) as nodes:
        measure.settle(source)
        _, (large, small) = nodes.bench("tasks", "--tasks", str(tasks), "--jobs", str(jobs))
    return _sample(tasks, large["seconds"], small["p50_ms"])


def spark(master: str, tasks: int, jobs: int, source: Path, scratch: Path) -> Sample:
    measure.settle(source)
    _, printed = measure.run([sys.executable, __file__, master, str(tasks), str(jobs), scratch])
    return _sample(tasks, *map(float, printed.split()[-2:]))


def policies(shardmill: Path, _source: Path, _scratch: Path) -> Sample:
    sample, printed = measure.run([shardmill, "bench", "scheduler", "--json"])
    labels = {"p50_ms": "median, ms", "p95_ms": "p95, ms", "over_ideal": OVER_IDEAL}
    rows = json.loads(printed)["schedulers"]
    return Sample(
        sample.seconds, details={f"{row['scheduler']}: {labels[key]}": row[key] for row in rows for key in labels}
    )


def _sample(tasks: int, seconds: float, job_ms: float) -> Sample:
    return Sample(seconds, details={RATE: tasks / seconds, LATENCY: job_ms})


def _spark_figures(master: str, tasks: int, jobs: int, temp: Path) -> tuple[float, float]:
    """The large job's seconds, and the small jobs' median in milliseconds."""
    with engines.spark_session(temp, master) as session:
        # The JVM's own RDDs need neither Python workers nor a query plan.
        context: Any = session.sparkContext._jsc
        deadline = time.monotonic() + START_SECONDS_MAX
        # The driver is listed among the executors.
        while master == SPARK_CLUSTER and context.sc().getExecutorMemoryStatus().size() <= REPLICAS:
            if time.monotonic() > deadline:
                raise BenchmarkError("Spark's executors did not start")
            time.sleep(0.1)

        def seconds(rdd: Any) -> float:
            start = time.perf_counter()
            rdd.count()
            return time.perf_counter() - start

        # The first pass is for the JIT compiler. Every RDD is new, or Spark would reuse its shuffle.
        for _ in range(2):
            large = seconds(context.parallelize([], tasks))
            small = [
                seconds(context.parallelize([], SMALL_JOB_TASKS).repartition(SMALL_JOB_TASKS)) for _ in range(jobs)
            ]
    return large, 1000 * statistics.median(small)


if __name__ == "__main__":
    print(*_spark_figures(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])))
