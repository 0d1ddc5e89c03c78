# This preset uses the default value of every setting.
