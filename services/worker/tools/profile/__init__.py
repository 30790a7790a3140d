"""`fourstroke profile`: what one rank's steps launch and, on a GPU, how long they take."""
