"""One time step as data: how it is recorded, differentiated and cut into stages."""
