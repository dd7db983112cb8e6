import pytest


@pytest.fixture(scope="session")
def ray_address(ray_cluster):
    """The GCS address of the shared Ray cluster, for scripts that connect to it."""
    import ray

    return ray.get_runtime_context().gcs_address
