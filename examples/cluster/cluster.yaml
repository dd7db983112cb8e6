# For Ray's cluster launcher, on AWS. From the root of a checkout:
#   python -m build --wheel
#   ray up examples/cluster/cluster.yaml
#   ray submit examples/cluster/cluster.yaml examples/cluster/job.py
#   ray down examples/cluster/cluster.yaml
cluster_name: raybus
max_workers: 4

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.large
  worker:
    min_workers: 2
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: m6i.large

# Every node needs raybus. The agent classes are pickled and sent by the job.
file_mounts:
  /tmp/wheels: ./dist
setup_commands:
  - pip install /tmp/wheels/raybus-*.whl
