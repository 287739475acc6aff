from .errors import UsageError as UsageError
from .harness.benchmark import Benchmark as Benchmark
from .harness.job import record as record
from .harness.job import turns as turns
from .harness.results import Case as Case
from .harness.results import Result as Result
from .harness.running import measure as measure
