"""Handles what depends on a video's file format.

`mp4` indexes an MP4 from its tables, `truncation` counts the frames that a damaged file has lost, and `frame_folder`
reads a folder of pictures as a video.
"""
