"""Finds running apps through the names of their Ray actors. Every function blocks."""

import contextlib
import os
import time
from typing import Any

import ray
from ray.exceptions import RayError, RaySystemError

from raybus.actors.errors import NotFound, RaybusError
from raybus.cluster.bootstrap.ray_connection import connect_to_ray, list_local_addresses
from raybus.cluster.transport.endpoints import Address
from raybus.cluster.transport.handshake import ProtocolVersionError
from raybus.cluster.transport.rpc import Endpoint
from raybus.cluster.worker.stubs import RAY_NAMESPACE

ACTOR_RESPONSE_TIMEOUT_SECONDS = 5.0
OTHER_INSTANCE_TIMEOUT_SECONDS = 0.5
"""The further wait once one instance has responded. Ray lists the actors of a lost node for about a minute."""
MAX_QUERIED_ACTORS = 4


def find_endpoint(app_name: str, address: str | None) -> Endpoint:
    """Return the endpoint of the app's controller. This process is connected to Ray only during the search.

    Raises `NotFound` if no running app is named `app_name`, and `RaybusError` if several are, or if it
    has an incompatible protocol version.
    """
    running_names: set[str] = set()
    endpoints: list[Endpoint] = []
    for cluster_address, is_explicit in _list_clusters(address):
        try:
            with connect_to_ray(cluster_address):
                running_names.update(name for name, _ in _group_actors_by_instance())
                endpoints += _query_endpoints(app_name)
        except ProtocolVersionError as error:
            raise RaybusError(f"Cannot connect to the app {app_name!r}: {error}.") from None
        except (RaybusError, ConnectionError):
            if is_explicit:
                raise
    if len(endpoints) > 1:
        raise RaybusError(f"{len(endpoints)} running apps are named {app_name!r}. Give each a unique name.")
    if not endpoints:
        other_names = ", ".join(sorted(running_names - {app_name}))
        raise NotFound(f"No app named {app_name!r} is running. Running apps: {other_names or 'none'}.")
    return endpoints[0]


def list_running_apps(address: str | None) -> list[str]:
    """Return the sorted names of the apps that have actors on the Ray cluster at `address`."""
    names: set[str] = set()
    for cluster_address, is_explicit in _list_clusters(address):
        ignored_errors = () if is_explicit else (RaybusError, ConnectionError)
        with contextlib.suppress(*ignored_errors), connect_to_ray(cluster_address):
            names.update(name for name, _ in _group_actors_by_instance())
    return sorted(names)


def _list_clusters(address: str | None) -> list[tuple[str, bool]]:
    """Return the addresses to search, and whether the user specified each. No result starts a new cluster."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address != "local":
        return [(address, True)]
    if ray.is_initialized():
        return [("auto", False)]
    default_addresses = [] if address else ["auto"]
    return [(cluster_address, False) for cluster_address in (*default_addresses, *list_local_addresses())]


def _group_actors_by_instance() -> dict[tuple[str, str], list[str]]:
    """Return the actor names by app name and instance id. Each start of an app has a new instance id."""
    actor_names: dict[tuple[str, str], list[str]] = {}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == RAY_NAMESPACE and actor["name"].count("/") == 2:
            app_name, instance_id, _ = actor["name"].split("/")
            actor_names.setdefault((app_name, instance_id), []).append(actor["name"])
    return actor_names


def _contact_actors(app_name: str, contacted_names: set[str]) -> dict[Any, str]:
    """Call some more actors of each instance, and add them to `contacted_names`. Return each call's instance id."""
    instance_by_ref: dict[Any, str] = {}
    for (name, instance_id), actor_names in _group_actors_by_instance().items():
        new_names = set(actor_names) - contacted_names if name == app_name else set()
        for actor_name in sorted(new_names, key=lambda name: (len(name), name))[:MAX_QUERIED_ACTORS]:
            contacted_names.add(actor_name)
            with contextlib.suppress(ValueError):
                instance_by_ref[ray.get_actor(actor_name, RAY_NAMESPACE).contact.remote()] = instance_id
    return instance_by_ref


def _query_endpoints(app_name: str) -> list[Endpoint]:
    """Return the controller's endpoint of each instance of the app that responds.

    Any single actor may be hung, unscheduled or on a lost node, and a standby may start another instance at any time.
    So the actors are listed again until one responds.
    """
    contacted_names: set[str] = set()
    instance_by_ref = _contact_actors(app_name, contacted_names)
    endpoints: list[Endpoint] = []
    deadline = time.monotonic() + ACTOR_RESPONSE_TIMEOUT_SECONDS
    while instance_by_ref:
        ready_refs, _ = ray.wait(list(instance_by_ref), timeout=OTHER_INSTANCE_TIMEOUT_SECONDS)
        if not ready_refs:
            if endpoints or time.monotonic() > deadline:
                break
            instance_by_ref |= _contact_actors(app_name, contacted_names)
            continue
        instance_id = instance_by_ref.pop(ready_refs[0])
        try:
            endpoint = ray.get(ready_refs[0])
        except RayError as error:
            # Protocol version 1 returns an instance of a class from that module, which cannot be unpickled here.
            if isinstance(error, RaySystemError) and "raybus.cluster.rpc" in str(error):
                raise ProtocolVersionError(1) from None
        else:
            endpoints.append(Endpoint(Address(endpoint.address.host, endpoint.address.port), endpoint.secret))
            instance_by_ref = {ref: other_id for ref, other_id in instance_by_ref.items() if other_id != instance_id}
    return endpoints
