/* nvFuser's evaluator asks torch for the GPU's properties, only to check limits against them. */
static int properties[1024] = {[0 ... 1023] = 2048};

/* at::cuda::getCurrentDeviceProperties() and at::cuda::getDeviceProperties(device) */
void *_ZN2at4cuda26getCurrentDevicePropertiesEv(void) { return properties; }
void *_ZN2at4cuda19getDevicePropertiesEa(char device) { return properties; }
