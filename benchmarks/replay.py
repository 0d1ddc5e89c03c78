"""A fake model actor that replays real rows, so that two cores can saturate a job's driver."""

import numpy as np
import pyarrow as pa
import ray

from uvos_stream.actors.nodes import inspect_node
from uvos_stream.job.span import SpanRows
from uvos_stream.looks.seam import Seam, Survey


def create_replay_actor_class(rows: pa.RecordBatch, closing_masks: Seam):
    """Return a replacement for `ModelActor` that repeats `rows` for every block.

    `rows` and `closing_masks` are the rows and the closing overlap masks of a video's first block.
    """

    def build_overlap_masks(block_edge):
        offset = block_edge - len(rows)
        subjects = closing_masks.subjects.items() if block_edge else ()
        return Seam(
            {
                key: {position + offset: rle for position, rle in rles_by_position.items()}
                for key, rles_by_position in subjects
            }
        )

    @ray.remote(concurrency_groups={"heartbeat": 1})
    class ReplayActor:
        def load_stage(self, *_):
            return ray.get_runtime_context().get_node_id()

        def inspect_node(self, *arguments):
            return inspect_node(*arguments)

        def discard_span(self, _):
            self.stop_positions = []

        @ray.method(concurrency_group="heartbeat")
        def get_heartbeat_age(self, _):
            return 0

        def begin_span(self, _, video, span, edges):
            self.video = video
            self.position = span.start
            self.stop_positions = sorted({*edges, span.stop})
            return self.set_overlap_masks()

        def set_overlap_masks(self, *_):
            return self.build_block_summaries(self.position, self.position + 1)[0]

        def build_block_summaries(self, start, stop):
            blocks = (
                block for block in self.video.blocks if block.start < stop and block.stop > start
            )
            return [
                Survey(
                    block,
                    build_overlap_masks(block.start),
                    build_overlap_masks(block.stop),
                    False,
                    False,
                )
                for block in blocks
            ]

        def advance_span(self, *_):
            start = self.position
            self.position = self.stop_positions.pop(0)
            positions = np.arange(start, self.position)
            batch = rows.take(positions % len(rows))
            video_names = pa.array([self.video.source.video] * len(batch))
            for name, column in {
                "video": video_names,
                "frame": positions,
                "cut": positions == 0,
            }.items():
                batch = batch.set_column(batch.schema.get_field_index(name), name, pa.array(column))
            return SpanRows(self.build_block_summaries(start, self.position), self.position, batch)

    return ReplayActor
