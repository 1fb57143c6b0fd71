#!/bin/sh
# Writes tls.crt and tls.key, valid for a year, into DIRECTORY. It makes ca.crt and ca.key there too,
# unless they exist: run it again to renew under the same CA.
set -eu
if [ $# -ne 3 ]; then
  echo "usage: $0 SERVICE NAMESPACE DIRECTORY" >&2
  exit 2
fi
umask 077
mkdir -p -- "$3"
cd -- "$3"

if [ ! -e ca.crt ] && [ ! -e ca.key ]; then
  openssl req -x509 -new -nodes -newkey rsa:2048 -sha256 -days 3650 -subj "/CN=Usher webhook CA" \
    -addext "keyUsage=critical,keyCertSign" -keyout ca.key -out ca.crt
elif [ ! -e ca.crt ] || [ ! -e ca.key ]; then
  echo "$3 holds only one of ca.crt and ca.key: restore the other, or use a new directory" >&2
  exit 2
fi

staging=$(mktemp -d ./issue.XXXXXX)
trap 'rm -r "$staging"' EXIT
cat > "$staging/extensions" <<END
subjectAltName=DNS:$1.$2.svc
extendedKeyUsage=serverAuth
authorityKeyIdentifier=keyid
END
openssl req -new -nodes -newkey rsa:2048 -subj /CN=pod-usher -keyout "$staging/tls.key" -out "$staging/request"
openssl x509 -req -sha256 -days 365 -in "$staging/request" -extfile "$staging/extensions" \
  -CA ca.crt -CAkey ca.key -set_serial "0x$(openssl rand -hex 16)" -out "$staging/tls.crt"
mv "$staging/tls.key" "$staging/tls.crt" .
