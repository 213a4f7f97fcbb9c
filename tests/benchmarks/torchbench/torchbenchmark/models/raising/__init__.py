raise FileNotFoundError("its data set is not installed")
