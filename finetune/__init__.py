from finetune.clashes import import_model

import_model()  # which also keeps the import paths of earlier releases working
