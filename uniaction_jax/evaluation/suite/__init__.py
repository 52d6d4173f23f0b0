"""Many actions from each image, generated, scored and reported in separate, resumable stages."""

from uniaction_jax.evaluation.suite.cases import read_cases
from uniaction_jax.evaluation.suite.plan import Format, Suite
from uniaction_jax.evaluation.suite.report import write_report
from uniaction_jax.evaluation.suite.scoring import score_suite

__all__ = ["Format", "Suite", "read_cases", "score_suite", "write_report"]
