"""What a process needs in order to take part in a run: the session, the ranks, the machine, patches and files."""
