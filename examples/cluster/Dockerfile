# The image for rayjob.yaml and standby.yaml. From the root of a checkout:
#   python -m build --wheel
#   docker build --file examples/cluster/Dockerfile --tag raybus-job:0.1 .
FROM rayproject/ray:2.61.0-py311-cpu
COPY dist/raybus-*.whl /tmp/wheels/
RUN pip install "$(ls /tmp/wheels/raybus-*.whl)[redis,web]"
COPY examples/cluster/job.py /home/ray/job.py
