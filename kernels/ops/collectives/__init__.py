"""All-gathers between ranks, through shared memory or MPI."""
