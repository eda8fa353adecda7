add_executable(make_resnet make_resnet.cpp)
cleave_use_torch(make_resnet)
