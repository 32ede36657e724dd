wsgi_app = "mysite.wsgi"


def post_worker_init(worker):
    from mysite.cron import handler

    handler.serve_in_thread(grace=20)  # under gunicorn's graceful_timeout, which is 30 s
