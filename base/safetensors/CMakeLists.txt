fanfold_library(fanfold_safetensors
  SOURCES checkpoint.cc header.cc
  PUBLIC fanfold_base
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
