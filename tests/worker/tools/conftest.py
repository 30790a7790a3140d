from fourstroke.worker.config.probe import has_triton

collect_ignore = [] if has_triton() else ["test_compile.py"]
