from fourstroke.worker.config.probe import has_triton

collect_ignore_glob = [] if has_triton() else ["*"]
