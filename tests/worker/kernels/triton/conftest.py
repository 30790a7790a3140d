from fourstroke.worker.config.probe import has_triton
from tests.support.gpu import choose_gpu_or_interpreter

choose_gpu_or_interpreter()
collect_ignore_glob = [] if has_triton() else ["*"]
