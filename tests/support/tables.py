"""Rows in parquet and Arrow files, which can hold videos as bytes."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from support.data import video_rows


def table_file(lab, rows, name, video_feature=None):
    """As `Lab.rows_file`. `name` ends in .parquet or .arrow."""
    listed = lab.rows_file(video_rows("a.mp4"), name.partition(".")[0])
    file, table = listed.with_name(name), pa.Table.from_pylist(rows)
    if video_feature is not None:
        features = datasets.Features.from_arrow_schema(table.schema)
        table = table.cast(datasets.Features({**features, "videos": video_feature}).arrow_schema)
    if file.suffix == ".parquet":
        pq.write_table(table, file)
    else:
        with pa.ipc.new_stream(str(file), table.schema) as writer:
            writer.write_table(table)
    listing = file.with_name("dataset_info.json")
    listing.write_text(listing.read_text().replace(listed.name, file.name))
    return file
