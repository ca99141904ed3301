#include "link.cuh"
