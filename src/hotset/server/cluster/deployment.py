"""Deploys the replicas on Ray Serve, which places them, routes to them and restarts them."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import ApplicationStatus

from hotset.host.errors import HotsetError
from hotset.server.cluster.front import Front
from hotset.server.cluster.replica import Replica, last_refusal
from hotset.server.cluster.shares import plan_spread
from hotset.server.supervisor.children import STOP_SECONDS
from hotset.server.supervisor.service import Supervisor

log = logging.getLogger(__name__)

# Ray's prefix router would send all conversations that share a long system prompt to one replica.
ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
HEALTH_SECONDS = 2.0  # between Ray's checks of a replica

_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}  # a replica logs its own requests and failures


@contextmanager
def deployed(
    name: str, make_service: Callable[[], Supervisor], devices: Iterable[str], replicas: int | None, max_requests: int
) -> Iterator[Front]:
    """Starts the replicas and waits for all of them. Each takes up to `max_requests`, and ends with the block."""
    spread = plan_spread(ray.nodes(), devices, replicas)
    log.info("Starting %d replica%s.", spread.replicas, "s" * (spread.replicas > 1))
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # Ray's proxy would be a way around the front's checks.
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    deployment = serve.deployment(
        Replica,
        num_replicas=spread.replicas,
        max_replicas_per_node=spread.per_node,
        ray_actor_options={"num_cpus": 1, "num_gpus": spread.gpus},
        max_ongoing_requests=max_requests,
        request_router_config=RequestRouterConfig(request_router_class=ROUTER),
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=STOP_SECONDS,
        logging_config=_QUIET,
    )
    serve.delete(name)  # which a front that was killed has left
    try:
        target = serve.RunTarget(deployment.bind(make_service, spread), name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        _wait_for_all(name)
        yield Front(handle, spread.replicas * max_requests)
    finally:
        serve.delete(name)


def _wait_for_all(name: str) -> None:
    """Raises the first replica's refusal. Ray's own wait would go on for ever once any other has started."""
    while (app := serve.status().applications[name]).status != ApplicationStatus.RUNNING:
        if cause := last_refusal():
            raise HotsetError(cause)
        if app.status == ApplicationStatus.DEPLOY_FAILED:
            reports = " ".join(one.message for one in app.deployments.values())
            raise HotsetError(
                f"A replica could not start. Check that every node has this hotset. {reports or app.message}"
            )
        time.sleep(0.5)
