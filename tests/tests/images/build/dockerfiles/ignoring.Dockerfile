FROM localhost/base
COPY . /context
COPY logs/* /logs/
