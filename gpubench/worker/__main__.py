from gpubench.worker.server import serve

serve()
