"""Study files and shape lists, the sampler, the search loop and the final round."""
