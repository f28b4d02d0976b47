"""Handles what depends on a video's file format.

Read `boxes` and then `mp4`, which indexes an MP4 from its tables. `truncation` counts the frames that a damaged file
has lost, and `frame_folder` reads a folder of pictures as a video.
"""
