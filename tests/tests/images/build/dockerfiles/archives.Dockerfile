FROM localhost/base
ADD plain.tar /plain/
ADD packed.tar.gz /packed
ADD plain.tar.xz /xz/
ADD a.txt not-a-tar.gz /files/
COPY plain.tar /kept/
ADD src /directory
ADD plain.tar packed.tar.gz /both/
