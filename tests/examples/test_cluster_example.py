import json
from pathlib import Path

import jsonschema
import ray
import yaml

from tests.support.paths import REPOSITORY_ROOT


def test_launcher_config_matches_ray_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    config = yaml.safe_load((REPOSITORY_ROOT / "examples" / "cluster" / "cluster.yaml").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(config)) == []
    assert config["head_node_type"] in config["available_node_types"]
