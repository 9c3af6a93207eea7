"""`mx.load` and `mx.save`. The packages that read and write the files load on first use."""
