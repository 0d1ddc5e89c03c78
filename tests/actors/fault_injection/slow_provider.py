"""A fake node provider whose launches stay pending while the config's `gate_file` exists."""

import time
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SlowProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        while Path(self.provider_config["gate_file"]).exists():
            time.sleep(0.1)
        return super().create_node_with_resources_and_labels(*arguments)

    def is_running(self, node_id):
        """Return False once the node's raylet has exited, as a cloud provider would."""
        node = self._nodes.get(node_id, {}).get("node")
        return not node or node.all_processes["raylet"][0].process.poll() is None

    def non_terminated_nodes(self, tag_filters):
        return list(filter(self.is_running, super().non_terminated_nodes(tag_filters)))
