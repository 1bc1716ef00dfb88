from moeroute.backends.reference import *  # noqa: F403
